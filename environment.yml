# A CPU-only alternative to run.sh: conda env create -f environment.yml
name: retina_lib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch-cpu=2.13
  - torchvision=0.28
  - pip
  - pip:
      - -e .[dev]
      - triton==3.8.0; sys_platform == "linux"
