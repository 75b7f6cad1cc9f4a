# Eight GPUs of one machine, with ZeRO-2 chosen by the launcher instead of by distributed.zero_stage.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
mixed_precision: "no"
num_machines: 1
num_processes: 8
