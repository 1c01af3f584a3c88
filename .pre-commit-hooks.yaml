- id: graphjson-validate
  name: graphjson validate
  description: Report every fault in cuDNN graph documents. Other JSON files are skipped.
  entry: graphjson validate --only-graphs
  language: python
  files: \.json$
- id: graphjson-fmt
  name: graphjson fmt
  description: Lay cuDNN graph documents out for review. Other JSON files are skipped.
  entry: graphjson fmt --only-graphs
  language: python
  files: \.json$
