# `make docs` builds the manual as a site, in build/site. Its navigation comes from docs/README.md.
site_name: llmflow
site_dir: build/site
strict: true
hooks:
  - docs/mkdocs_hooks.py
exclude_docs: |
  *.py
  __pycache__/

extra_css: [site.css]
theme:
  name: material
  # Without this, each page would fetch fonts from Google.
  font: false
  features: [navigation.tabs, navigation.sections, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # Anchors as GitHub makes them, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
