# What marks a tumour as malignant, from the biopsies of the demo's three clinics.
data:
  features:
    mean_radius: {type: number}
    mean_texture: {type: number}
    mean_smoothness: {type: number}
  label: {column: diagnosis, type: binary, negative: [benign], positive: [malignant]}
model: {kind: logistic}
