"""What a launcher's environment says of the job, which MPI's own world must agree with."""

import os

# Of MPICH and Intel MPI, PMIx, Open MPI, MVAPICH and Cray.
_MPI_RANKS = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID")
_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
# Of srun, Flux and torchrun. SLURM_NTASKS is not among them: a batch script has it too, and is
# one process.
_OTHER_RANKS = ("SLURM_PROCID", "FLUX_TASK_RANK")
_OTHER_SIZES = ("SLURM_STEP_NUM_TASKS", "FLUX_JOB_SIZE", "WORLD_SIZE")


def is_from_mpi_launcher() -> bool:
    return any(name in os.environ for name in _MPI_RANKS)


def least_size() -> tuple[int, str]:
    """How many ranks the job has at least, and the variable that says so."""
    found = _sizes_in(_MPI_RANKS, _MPI_SIZES)
    # An mpiexec inside an allocation starts its ranks from processes that have Slurm's variables.
    if not any(name in os.environ for name in _MPI_SIZES):
        found += _sizes_in(_OTHER_RANKS, _OTHER_SIZES)
    return max(found, default=(1, ""))


def _sizes_in(ranks: tuple[str, ...], sizes: tuple[str, ...]) -> list[tuple[int, str]]:
    values = {name: os.environ.get(name, "") for name in (*ranks, *sizes)}
    return [
        (int(x) + (name in ranks), f"{name}={x}") for name, x in values.items() if x.isdecimal()
    ]
