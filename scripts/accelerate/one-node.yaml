# Eight GPUs of one machine. The recipe decides the number type, DDP or ZeRO, and the size of a step.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 1
num_processes: 8
