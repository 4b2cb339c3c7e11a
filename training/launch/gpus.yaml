# One process for each GPU of one machine. For several machines, see docs/performance.md.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: 2
mixed_precision: "no"
use_cpu: false
