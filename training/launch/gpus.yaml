# One process for each GPU of one machine. For several machines, launch on each with --num_machines,
# --machine_rank, --main_process_ip and --main_process_port, and put output_dir on a shared file system.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: 2
mixed_precision: "no"
use_cpu: false
