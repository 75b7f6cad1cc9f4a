# Four machines of eight GPUs. Run the same command on each, with --machine_rank R --main_process_ip FIRST_NODE.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 4
num_processes: 32
main_process_port: 29500
rdzv_backend: static
same_network: true
