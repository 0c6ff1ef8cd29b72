# A passage, then a statement for the model to complete from it.
task: based_drop
dataset_path: hazyresearch/based_drop
validation_split: validation
output_type: generate_until
doc_to_text: !function lit_tidegsa.evaluate.harness.cloze.prompt
doc_to_target: "{{answers[0]}}"
process_results: !function lit_tidegsa.evaluate.harness.cloze.score
generation_kwargs: {until: ["\n"], max_gen_toks: 48, do_sample: false}
metric_list:
  - {metric: contains, aggregation: mean, higher_is_better: true}
