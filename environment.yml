# An alternative to run.sh that brings its own Python: conda env create -f environment.yml
name: retina_lib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - -c constraints.txt
      - -e .[dev]
