# What the release after 400bb21 adds. Arguments after a * are given by name.
python:
  tree_tasks:
    Call: "name arguments"
    View: "k status name ancestors children siblings ragged path"
    Interface: ""
    TreeSearchEnv: "* interface tasks environment"
    read_tasks: "source * draws seed"
    chat_messages: "episode * interface"
    compact_transcript: "episode * interface"
  agents:
    AgentOptions: "* interface"
    evaluate: "models output_dir * benchmark names token_budget dry_run"
  agents.circuits:
    Lab: "model * interface"
    analyze: "model output_dir * interface"
  training:
    PPOConfig: "* detach_critic decisions_only lam_fraction"
    PPOTrainer: "* interface"
    extend_template: "tokenizer config * arguments"
methods:
  agents.circuits.Lab:
    probe: "transcript"
    without_fact: "role"
    with_seed: "seed"
  tree_tasks.Interface:
    rules: "k lenient ragged"
    tools: "k"
    call: "action view"
    action: "call view"
    show: "view"
    tool: ""
  tree_tasks.TreeToolEnvironment:
    of: "interface k * environment"
attributes: {}
commands:
  train: "interface recall_steps"
  evaluate: "interface benchmark name dry_run token_budget"
  compare: "output_dir"
  serve: "depth k shape tasks interface environment lenient host port sessions"
  analyze: "interface"
  play: "interface"
  dataset: "interface"
recipes: "smollm2-search"
