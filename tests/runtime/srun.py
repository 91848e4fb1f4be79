"""Starts a command as two tasks, with the variables that srun gives them: srun.py GPUS COMMAND...

If GPUS is "own_gpus", each task sees only its own, as with --gpus-per-task=1.
"""

import os
import subprocess
import sys

STEP = dict(SLURM_JOB_ID=str(os.getpid()), SLURM_STEP_ID="0", SLURM_STEP_NODELIST="localhost", SLURM_NODEID="0")
STEP |= dict(SLURM_NTASKS="2", SLURM_STEP_NUM_TASKS="2", SLURM_STEP_TASKS_PER_NODE="2", SLURM_CPUS_ON_NODE="2")

if __name__ == "__main__":
    del os.environ["OMP_NUM_THREADS"]
    tasks = []
    for number in "01":
        variables = STEP | dict(SLURM_PROCID=number, SLURM_LOCALID=number)
        variables |= dict(CUDA_VISIBLE_DEVICES=number) if sys.argv[1] == "own_gpus" else {}
        tasks.append(subprocess.Popen(sys.argv[2:], env=os.environ | variables))
    sys.exit(max(abs(task.wait()) for task in tasks))
