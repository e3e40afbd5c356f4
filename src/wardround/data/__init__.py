"""The only code that opens patient data: tables, images, labels, patient ids and splits."""
