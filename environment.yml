# Python and pip come from conda-forge; the packages are those of pyproject.toml.
name: prmbook
channels: [conda-forge]
dependencies:
  - python=3.15
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .
