# pip install ".[docs]", then mkdocs serve.
site_name: keras-cg
site_description: Conjugate-gradient and Newton training for Keras 3
theme: readthedocs
use_directory_urls: false

# Pages link to files outside docs/ too. tests/test_docs.py checks every link.
validation:
  links:
    not_found: ignore
    unrecognized_links: ignore

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options:
              warn_missing_types: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_source: false
