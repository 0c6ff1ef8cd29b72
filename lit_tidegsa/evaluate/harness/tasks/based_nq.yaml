include: based_drop.yaml
task: based_nq
dataset_path: hazyresearch/based_nq_2048
