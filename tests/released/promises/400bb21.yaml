# What 400bb21 offers beyond interface.yaml. Arguments after a * are given by name.
python:
  tree_tasks:
    Observation: "status name"
    rule_penalty: "completions environments"
  agents:
    AgentOptions: >-
      mode examples temperature max_new_tokens batch_size revision trust_remote_code device dtype base_url
      api_key_env concurrency max_retries timeout rules_file chat_template_kwargs request_fields
    evaluate: >-
      models output_dir * depths shape k goal_prior name_pool episodes seed tasks split dataset_config
      dataset_revision lenient step_limit environment overwrite quiet
  agents.circuits:
    Lab: "model * depth k seed environment"
    analyze: >-
      model output_dir * depth k probes episodes top_heads seed environment overwrite quiet revision
      trust_remote_code device dtype
  hub_cards:
    push: "folder repo_id * private revision dry_run token dataset_id"
  training:
    ModelRecipe: >-
      architecture hidden_size num_layers num_heads mlp_size name_size copy_init max_positions base_steps
      base_lengths base_weight_decay base_echo base_sharpening base_learning_rate learned_positions
      train_up_row
    PPOConfig: >-
      * stages stage_episodes frozen_later format max_new_tokens final_lam final_entropy_coef reinforce
      later_exploration_coef head_lr_scale train_layers context_actions
    PPOTrainer: "model args processing_class train_dataset callbacks peft_config * reward_funcs environment"
    extend_template: "tokenizer config"
methods:
  tree_tasks.Episode:
    status: "node"
    observe: "node"
    untried: ""
    step: "move"
  tree_tasks.Stream:
    random: ""
    below: "bound"
    weighted: "probabilities"
    distinct: "count bound"
  tree_tasks.Task:
    children: "node"
    require_k: "k"
    path_to: "node"
  tree_tasks.TaskFamily:
    task: "seed index split"
  tree_tasks.TreeSearchEnv:
    reset: "* seed options"
    step: "action"
    render: ""
  tree_tasks.TreeToolEnvironment:
    reset: ""
    get_reward: ""
    down: "child"
    up: ""
  agents.Agent:
    begin: "episodes"
    describe: ""
    first_prompt: "episode"
    check: "task"
  agents.AgentOptions:
    briefing: ""
    prompt_settings: ""
    warn_unused: "used by"
  agents.circuits.Lab:
    games: "count purpose first"
    probes: "count situations purpose"
    run: "probes"
    pairs: "role count purpose"
    sample: "count purpose"
    play: "count heads source purpose"
  training.PPOConfig:
    family: "depth shape"
  training.PPOTrainer:
    collect_rollout: ""
    assign_credit: "trajectories games rewards"
    loss: "actor_critic minibatch"
    log: "logs start_time"
    create_optimizer: "model"
    save_model: "output_dir _internal_call"
    write_state: "folder"
    read_state: "folder"
    rewards: "episodes"
    clipped_surrogate: "actor_critic minibatch scores"
    total: ""
    record: ""
    train: ""
    compute_loss: "model inputs"
    get_train_dataloader: ""
    create_model_card: ""
attributes:
  tree_tasks.Episode: >-
    words extra_rules observations observation reward task stream lenient step_limit node steps outcome
    detail left_early prompt_tokens reply_tokens canonical_replies
  tree_tasks.Move: "action error reply content"
  tree_tasks.Observation: "status name"
  tree_tasks.Outcome: >-
    GOAL REPEATED_MOVE DOWN_AT_LEAF UP_AT_ROOT NO_SUCH_ACTION UNREADABLE_REPLY REPLY_CUT_OFF STEP_LIMIT
    CONTEXT_FULL ENDPOINT_ERROR
  tree_tasks.Task: "names first_child goal k shape goal_prior parents depth digest"
  tree_tasks.TaskFamily: "depth k shape goal_prior branch_probability name_pool max_nodes"
  tree_tasks.TreeSearchEnv: "metadata family lenient action_space observation_space"
  agents.Agent: "name batch_size concurrency"
  agents.circuits.Lab: "model heads policy transcripts family seed environment"
  training.PPOConfig: "mixtures steps_per_rollout"
  training.PPOTrainer: "episodes model args policy curriculum"
commands:
  train: >-
    stages environment context_actions epsilon single_tokens keep_layers train_layers format call_steps
    max_new_tokens learned_positions train_up_row report_to help_all stage_episodes frozen_later final_lam
    final_entropy_coef reinforce later_exploration_coef head_lr_scale imitation
  evaluate: "environment rules_file chat_template_kwargs request_fields"
  analyze: "environment"
  play: "environment name_pool rules_file chat_template_kwargs request_fields"
  dataset: "rules_file chat_template_kwargs request_fields"
  demo: "model output_dir revision overwrite"
  push: "dataset_id"
recipes: >-
  chat default depth1-only depth2-only distilgpt2 distilgpt2-depth1 distilgpt2-no-long-contexts
  distilgpt2-no-single-tokens distilgpt2-short distilgpt2-six-layers gpt2-positions gpt2-short imitation k2
  k4 learned-positions no-base own-tokens paper paper-depth1-only paper-depth2-only paper-exact paper-ranked
  pretrained pythia-short ranked ranked-mild ranked-permuted ranked-undiscounted smollm2-chat smollm2-lora
