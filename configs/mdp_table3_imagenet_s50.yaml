# evaluate: Table 3 of the MDP paper on ImageNet-S50, delta_f of seven perturbations.
# For the other columns, set --model.name to torchvision/<name> with resnet34, resnet50, mobilenet_v2, vgg16 or alexnet.
data:
  class_path: ImageNetS50
model:
  name: torchvision/resnet18
methods: []
metrics: [delta_f]
