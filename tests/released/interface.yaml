# What releases have promised. Arguments after a * are given by name.
python:
  tree_tasks:
    UP: ""
    Episode: "task stream * lenient step_limit"
    InputError: ""
    Move: "action error reply content"
    Outcome: ""
    Stream: ""
    Task: "names first_child goal k shape goal_prior"
    TaskFamily: "depth k shape goal_prior branch_probability name_pool"
    TreeSearchEnv: "family * lenient render_mode"
    TreeToolEnvironment: "* show_rules"
    chat_messages: "episode * plain"
    compact_transcript: "episode"
    dfs_actions: "task * ranked"
    parse_reply: "reply k * cut_off"
    random_walk: "episode"
    randomized_dfs: "episode"
    ranked_dfs: "episode"
    read_tasks: "source * split config revision check"
    rules_text: "k * lenient"
    task_from_record: "record"
    task_record: "task"
    tool_schemas: "k"
    write_tasks: "path tasks"
  agents:
    Agent: ""
    AgentOptions: >-
      mode examples temperature max_new_tokens batch_size revision trust_remote_code device dtype base_url
      api_key_env concurrency max_retries timeout
    evaluate: >-
      models output_dir * depths shape k goal_prior name_pool episodes seed tasks split dataset_config
      dataset_revision lenient step_limit overwrite quiet
    load_agent: "name * k"
    rollout: "agent episodes"
  agents.circuits:
    analyze: >-
      model output_dir * depth k probes episodes top_heads seed overwrite quiet revision trust_remote_code
      device dtype
  hub_cards:
    build_dataset: >-
      output_dir * depths shape k goal_prior name_pool train validation test seed model only_solved
      config_name overwrite quiet
    push: "folder repo_id * private revision dry_run token"
  training:
    ModelRecipe: >-
      architecture hidden_size num_layers num_heads mlp_size name_size copy_init max_positions base_steps
      base_lengths base_weight_decay base_echo base_sharpening base_learning_rate
    PPOConfig: >-
      * k depths thresholds shape branch_probability goal_prior name_pool gamma lam vf_coef
      advantage_std_floor exploration_coef exploration_fraction attention_lr_scale train_embeddings output_dir
      seed max_steps per_device_train_batch_size learning_rate lr_scheduler_type adam_beta2 entropy_coef
      loss_type logging_steps save_steps save_total_limit bf16 activation_checkpointing
      ddp_find_unused_parameters ddp_broadcast_buffers dataloader_pin_memory disable_dropout num_generations
    PPOTrainer: "model args processing_class train_dataset callbacks peft_config"
    base_model: "recipe * k name_pool seed quiet"
commands:
  train: >-
    config k depths thresholds shape branch_probability goal_prior name_pool gamma lam vf_coef
    advantage_std_floor exploration_coef exploration_fraction attention_lr_scale train_embeddings output_dir
    seed max_steps per_device_train_batch_size learning_rate lr_scheduler_type adam_beta2 entropy_coef
    loss_type logging_steps save_steps save_total_limit bf16 activation_checkpointing
    ddp_find_unused_parameters ddp_broadcast_buffers dataloader_pin_memory disable_dropout num_generations
    architecture hidden_size num_layers num_heads mlp_size name_size copy_init max_positions base_steps
    base_lengths base_weight_decay base_echo base_sharpening base_learning_rate overwrite tasks dataset_config
    dataset_revision eval_depths eval_episodes analyze threads model_name_or_path model_revision use_peft
    lora_target_modules beta push_to_hub hub_model_id resume_from_checkpoint
  evaluate: >-
    model output_dir depths episodes k shape goal_prior seed name_pool tasks split dataset_config
    dataset_revision lenient step_limit overwrite mode examples temperature max_new_tokens batch_size revision
    trust_remote_code device dtype base_url api_key_env concurrency max_retries timeout
  analyze: >-
    model output_dir depth k probes episodes top_heads seed overwrite revision trust_remote_code device dtype
  play: >-
    model depth k shape goal_prior seed lenient delay mode examples temperature max_new_tokens batch_size
    revision trust_remote_code device dtype base_url api_key_env concurrency max_retries timeout
  dataset: >-
    output_dir depths k shape goal_prior seed name_pool train validation test model only_solved config_name
    overwrite mode examples temperature max_new_tokens batch_size revision trust_remote_code device dtype
    base_url api_key_env concurrency max_retries timeout
  push: "repo_id private revision dry_run"
  study: "only output_dir docs_dir jobs"
