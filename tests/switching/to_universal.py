"""DeepSpeed's converter. Run by its own name, its functions could not be sent to its workers."""

from deepspeed.checkpoint import ds_to_universal

if __name__ == "__main__":
    ds_to_universal.main(ds_to_universal.parse_arguments())
