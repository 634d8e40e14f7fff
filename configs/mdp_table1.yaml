# train: Table 1 of the MDP paper, for the range L. Add --data.range T for the range T.
data:
  class_path: SHAPEval
  init_args:
    shuffles: 4
methods:
  - {name: shap-mdp, max_evals: 10000}
  - {name: shap-median-dp, max_evals: 10000}
  - {name: shap-black, max_evals: 10000}
  - {name: shap-white, max_evals: 10000}
  - {name: shap-blur-5, max_evals: 10000}
  - {name: shap-blur-15, max_evals: 10000}
  - {name: shap-blur-51, max_evals: 10000}
  - {name: shap-telea, max_evals: 10000}
  - {name: shap-navier-stokes, max_evals: 10000}
  - {name: shap-mdp-cell, max_evals: 10000}
  - {name: shap-grey, max_evals: 10000}
  - zero
  - random
