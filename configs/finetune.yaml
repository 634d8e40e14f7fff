# train: fine-tune a pretrained model, then explain 20 test images. Requires --data.root.
# For another dataset, pass --data Flowers or --data Folder before --data.root.
data:
  class_path: Pets
  init_args:
    limit: 20
    batch_size: 16
model:
  name: resnet18
  lr: 3.0e-3
  trunk_lr: 3.0e-5  # With few images, the head's learning rate would degrade the backbone's pretrained features.
trainer:
  max_epochs: 10
target: predicted
methods: [shap-mean, gradcam, random, centre]
metrics: [faithfulness]
