"""Model-written phrases for synthetic notes. They are not clinical text, and none names a class."""

from typing import NamedTuple


class Phrases(NamedTuple):
    """One class's banks. No phrase is in two banks, so each points to exactly one class."""

    observations: tuple[str, ...]
    signs: tuple[str, ...]
    contexts: tuple[str, ...]
    indicators: tuple[str, ...]


PHRASES = {
    "Normal": Phrases(
        observations=(
            "breathing is quiet and unlaboured",
            "air entry is equal on both sides",
            "the patient feels well",
            "vital signs are all within range",
            "exercise tolerance is unchanged",
            "auscultation reveals no added sounds",
        ),
        signs=(
            "evenly aerated lungs",
            "crisp costophrenic recesses",
            "a slim cardiac outline",
            "smoothly domed hemidiaphragms",
            "finely tapering vessels",
            "an unremarkable mediastinum",
        ),
        contexts=(
            "a pre-employment medical",
            "clearance for elective surgery",
            "a visa health check",
            "an annual wellness visit",
            "screening as a kidney donor",
        ),
        indicators=(
            "a reassuring blood count",
            "an oxygen saturation of 99% on air",
            "spirometry as predicted",
            "undetectable inflammatory markers",
        ),
    ),
    "Pneumonia": Phrases(
        observations=(
            "the cough brings up rusty sputum",
            "rigors began two nights ago",
            "coarse crackles are heard over one lobe",
            "bronchial breathing is audible",
            "the temperature spikes to 39.5 degrees",
            "the phlegm has turned thick and green",
        ),
        signs=(
            "dense lobar consolidation",
            "branching air bronchograms",
            "a focal airspace shadow",
            "an opacity bounded by a fissure",
            "a segmental infiltrate",
            "a confluent patch in one zone",
        ),
        contexts=(
            "a choking episode at a meal",
            "a chest infection that outlasted amoxicillin",
            "a relapse after influenza",
            "sudden confusion in a care home",
            "a fever during chemotherapy",
        ),
        indicators=(
            "a marked neutrophilia",
            "a raised procalcitonin",
            "diplococci in the sputum",
            "a positive urinary antigen",
        ),
    ),
    "COVID-19": Phrases(
        observations=(
            "smell and taste have disappeared",
            "a dry cough has lasted eight days",
            "hypoxia is out of keeping with the distress",
            "muscle aches and exhaustion dominate",
            "saturation drops on a short walk",
            "a sore throat and headache came first",
        ),
        signs=(
            "bilateral ground-glass haze",
            "peripheral patchy shadowing",
            "multifocal opacities near the chest wall",
            "fine reticulation in both lower zones",
            "hazy outer lung with central sparing",
            "scattered rounded veils",
        ),
        contexts=(
            "a household cluster of illness",
            "a call from contact tracers",
            "worsening during home isolation",
            "an outbreak at the workplace",
            "a return from a cruise",
        ),
        indicators=(
            "a low lymphocyte count",
            "a steeply rising ferritin",
            "viral RNA on a nasal swab",
            "an elevated interleukin-6",
        ),
    ),
    "Pleural Effusion": Phrases(
        observations=(
            "percussion is stony dull at one base",
            "breath sounds fade towards the diaphragm",
            "one side of the chest feels heavy",
            "tactile fremitus is reduced",
            "the patient prefers to lie on one side",
            "chest expansion is lopsided",
        ),
        signs=(
            "a blunted lateral angle",
            "a meniscus climbing the chest wall",
            "a uniform basal whiteout",
            "fluid tracking into the fissure",
            "an obscured diaphragmatic contour",
            "a layering dependent density",
        ),
        contexts=(
            "staging of a breast tumour",
            "decompensated cirrhosis",
            "past asbestos exposure",
            "follow-up after a chest drain",
            "a flare of rheumatoid disease",
        ),
        indicators=(
            "an anechoic pocket on ultrasound",
            "straw-coloured aspirate",
            "an exudate by protein ratio",
            "a low serum albumin",
        ),
    ),
    "Cardiomegaly": Phrases(
        observations=(
            "the apex beat is displaced",
            "both ankles are swollen",
            "sleep needs three pillows",
            "the jugular veins are distended",
            "a gallop rhythm is present",
            "a pansystolic murmur radiates to the axilla",
        ),
        signs=(
            "a cardiothoracic ratio above one half",
            "a globular heart shadow",
            "a bulging left ventricular border",
            "a splayed carina",
            "a prominent right atrial curve",
            "a widened cardiac silhouette",
        ),
        contexts=(
            "decades of poorly controlled hypertension",
            "review of a leaking valve",
            "an old myocardial infarction",
            "a family history of cardiomyopathy",
            "newly found atrial fibrillation",
        ),
        indicators=(
            "a high natriuretic peptide",
            "an ejection fraction of 30%",
            "tall QRS voltages",
            "dilated chambers on echocardiography",
        ),
    ),
}

# The slots always come in this order, and two of the seven templates leave out the context.
TEMPLATES = (
    "The film shows {sign_1} and {sign_2}. At the bedside, {observation}. Referred for {context}, with {indicator}.",
    "Findings: {sign_1}; {sign_2}. Examination: {observation}. History: {context}. Tests: {indicator}.",
    "There is a report of {sign_1}, also {sign_2}, and {observation}. Seen for {context}. Work-up gave {indicator}.",
    "Imaging suggests {sign_1} along with {sign_2}. Today {observation}. The request cites {context} and {indicator}.",
    "Note {sign_1}, then {sign_2}. On review, {observation}. Background of {context}. Results include {indicator}.",
    "Radiograph read as {sign_1} with {sign_2}. Clinically, {observation}. The chart lists {indicator}.",
    "First impression: {sign_1}, possibly {sign_2}. Meanwhile {observation}, and tests return {indicator}.",
)
