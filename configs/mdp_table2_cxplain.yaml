# train: CXPlain's row of the MDP paper's Table 2, for the predicted class. Its map is positive, as a CAM's is.
data:
  class_path: SHAPEval
  init_args:
    shuffles: 4
target: predicted
methods: [gradcam, zero, random]
metrics: [residual, residual_positive]
cxplain:
  perturbation: mdp
  grid: [1, 16]
  max_epochs: 30
