"""Trains with mmengine's own Runner: python -m tests.integrations.oracle '[[CONFIG, FOLDER, OVERRIDES], ...]'"""

import json
import os
import sys
from pathlib import Path

from mmengine import Config
from safetensors.torch import save_file

if __name__ == "__main__":
    # mmengine would spend ten seconds on importing these.
    sys.modules.update(dict.fromkeys(["colossalai", "deepspeed", "transformers", "bitsandbytes"]))
    from mmengine.runner import Runner

    # The Runner cannot read its own checkpoints under torch's safe loader.
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    for path, folder, overrides in json.loads(sys.argv[1]):
        sys.path.append(str(Path(path).parent))
        config = Config.fromfile(path)
        config.merge_from_dict({"work_dir": folder, "experiment_name": Path(folder).name, **overrides})
        runner = Runner.from_cfg(config)
        save_file(runner.train().state_dict(), Path(folder, "model.safetensors"))
        Path(folder, "scores.json").write_text(json.dumps(runner.val()))
