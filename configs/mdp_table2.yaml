# train: Table 2 of the MDP paper, Partition SHAP against gradient methods, CAMs, LIME and FastSHAP.
# The paper scores CAMs by residual_positive. CXPlain explains only one class, so it has the config mdp_table2_cxplain.
data:
  class_path: SHAPEval
  init_args:
    shuffles: 4
methods:
  - {name: shap-mdp, max_evals: 10000}
  - {name: shap-mdp-cell, max_evals: 10000}
  - {name: shap-grey, max_evals: 10000}
  - gradient-shap
  - deep-shap
  - gradcam
  - gradcam-pp
  - smooth-gradcam-pp
  - lime
  - zero
  - random
metrics: [residual, residual_positive]
fastshap:
  perturbation: mdp
  grid: [1, 16]  # The blocks that the ramp's permutations move.
  coalitions: 8
  max_epochs: 10
