# Several CPU processes. Pass --use_cpu to the script as well.
# MULTI_GPU is what makes accelerate spawn processes: with MULTI_CPU it silently starts one.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"
use_cpu: false
