site_name: parallel_ad
site_description: Thread-parallel reverse-mode automatic differentiation for NumPy
site_dir: build/manual
use_directory_urls: false # So that it can be read from the disk.
strict: true
validation:
  anchors: warn
  unrecognized_links: warn

theme:
  name: readthedocs
  highlightjs: false # It would come from the network.
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

hooks: [scripts/manual_pages.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_attribute_values: false
            show_labels: false
            show_root_toc_entry: false
            show_if_no_docstring: true
            merge_init_into_class: true
            show_signature_annotations: false
            filters: ["!^_"]
