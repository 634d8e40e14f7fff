# train: fit CXPlain to a classifier, then rank it on 20 held-out images. Requires --data.root and --model.name.
data:
  class_path: Folder
  init_args:
    limit: 20
    batch_size: 16
model:
  name: null
freeze_classifier: true
cxplain:
  perturbation: mean
trainer:
  max_epochs: 50
patience: 5
target: predicted
methods: [shap-mean, random, centre]
metrics: [faithfulness]
