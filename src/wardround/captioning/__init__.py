"""Reports that a vision-language model generates from images, as the text input of any method."""
