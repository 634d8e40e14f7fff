# evaluate: the saturation example of the CPDA paper. The score is a maximum over cells, so removing one cell often
# leaves it unchanged.
data:
  class_path: Task
  init_args:
    name: saturated
    limit: 50
model:
  name: generator
target: 1
methods:
  - {name: cpda, patch: 8, stride: 8}
  - {name: pda, patch: 8, stride: 8}
  - {name: occlusion, patch: 8, stride: 8}
  - shap-marginal
  - zero
  - random
metrics: [residual]
