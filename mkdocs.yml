site_name: modelyard
strict: true
use_directory_urls: false # so that the built pages also open from a disk; search needs a server
theme:
  name: mkdocs
  color_mode: auto
  highlightjs: false # it would come from another host
  navigation_depth: 3
extra_css: [css/site.css]
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start: index.md
  - Tutorials:
      - Classify digits: tutorials/classify.md
      - Name, outline and measure: tutorials/multitask.md
      - Answer in JSON: tutorials/vlm.md
      - Hide people: tutorials/anonymize.md
      - Compose operators: tutorials/operator.md
  - Tasks:
      - classify.md
      - multitask.md
      - vlm.md
      - preferences.md
      - audio.md
      - anonymize.md
      - review.md
      - video.md
      - generators.md
      - operators.md
  - Coming from:
      - Model Garden's classifier: garden.md
      - Model Garden's experiments: garden-multitask.md
      - MindSpeed-MM and LLaMA-Factory: mindspeed.md
      - DeepPrivacy2: deepprivacy2.md
      - pOps: pops.md
  - Guides:
      - data.md
      - adapters.md
      - heads.md
      - trust.md
      - sweep.md
      - distil.md
      - serve.md
      - commands.md
      - python.md
      - config.md
      - runs.md
      - privacy.md
      - scaling.md
      - gpu.md
  - Reference:
      - keys.md
      - api.md
      - glossary.md
  - About:
      - guarantees.md
      - speed.md
      - architecture.md
      - contributing.md
      - upgrading.md
