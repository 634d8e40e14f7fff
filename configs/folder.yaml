# evaluate: the default config. A directory of images, flat or with one subdirectory per class.
# Requires --data.root and --model.name.
data:
  class_path: Folder
methods: [auto, random, centre]
metrics: [faithfulness, grid_pointing, randomisation]
