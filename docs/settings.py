"""Writes settings.md from the table of settings: python docs/settings.py"""

from pathlib import Path

from tapetrain.settings import TABLE, default_of

PAGE = """\
<!-- Written by docs/settings.py. -->
# Settings

Each setting is a flag (`--batch-size 64`), a hyperparameter (`batch_size`), a key of the JSON object that
`--config` names, and a keyword of `tapetrain.fit`. A flag overrides the file.

Lists are comma-separated or JSON. Mappings are JSON or Python-style. A setting marked "per head" takes one value for
all heads, or a mapping by head name. `None` and `null` mean the default. One layer of quotes is stripped, since some
SageMaker SDKs add it.

| Setting | Meaning | Takes | Default |
|---|---|---|---|
{rows}

Settings that start with `model_` belong to [the model](models.md). What `model=auto` chooses depends on the data's
size and shape, and the plan prints each choice in its row `chosen`. `model=tcn` chooses the same settings.

## Batch, micro-batch and accumulation

`batch_size` = `micro_batch_size` x `accumulation_steps` x devices. Give any two; three that disagree are an error.
`accumulation_steps` alone splits the default batch of 64. A batch is cut into parts that differ by at most one example.

`micro_batch_size=auto` starts with the device's whole part of the batch, and halves it when memory runs out. A CPU
gives no such warning, so there it starts from at most 8 MB of input (but 64 examples, if those are under 128 MB) and
at most 4,096 examples. On a GPU it starts from what the model's activations and the card's memory allow,
and from at most 512 MB of input.

## The learning rate

With `s` steps done, the rate is `learning_rate` x min(`s` / `warmup_steps`, 1) x cosine / (1 + `decay` x `s`).
The cosine falls from 1, when the warm-up ends, to 0 at step `decay_steps`; `lr_schedule=constant` leaves it out.

## The environment

| Variable | Meaning |
|---|---|
| `SAGEMAKER_BASE_DIR` | Stands in for `/opt/ml` |
| `TF_CONFIG` | [The hosts](distributed.md) |
| `TAPETRAIN_ARRIVAL_SECONDS` | How long hosts wait for each other at the start: 900 |
| `TF_CPP_MIN_LOG_LEVEL=0` | Shows TensorFlow's own log, which a job hides |
| `CUDA_VISIBLE_DEVICES=-1` | Trains on the CPU of a host that has a GPU |
"""


def page() -> str:
    rows = [f"| `{name}` | {field.description} | {field.title} | {default_of(name)} |" for name, field in TABLE.items()]
    return PAGE.format(rows="\n".join(rows))


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page())
