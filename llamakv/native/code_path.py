"""The ways in which a model can be computed on a CPU, and those of its projector."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CodePath:
    """The default is llama.cpp's plainest: its own kernels, on the weights as the file has them."""

    isa: str | None = None
    """The instruction set of our kernels, or None to do without them."""
    packs: bool = False
    """Whether our kernels keep a packed copy of the weights that they multiply."""
    repacks: bool = False
    """Whether llama.cpp may repack weights, as for AMX. That hides them from our kernels."""
    embeds: bool = True
    """False if embeddings crash this build on every path, and so are refused."""
    rotates: bool = True
    """Whether llama.cpp rotates what goes into a quantized cache, which makes that more exact.

    It sizes a graph by the model's tensors alone, and aborts if the rotations overfill it.
    """

    def __str__(self) -> str:
        matmul = "matmul on repacked weights" if self.repacks else "matmul"
        theirs = f"llama.cpp's {matmul}"
        if self.isa is None:
            return f"llama.cpp's attention and {matmul}"
        if not self.packs and not self.repacks:
            return f"llamakv's attention and wide matmul for {self.isa}, and {theirs} for the rest"
        if not self.packs:
            return f"llamakv's attention for {self.isa}, and {theirs}"
        ours = f"llamakv's attention and matmul for {self.isa}"
        return f"{ours}, and {theirs}" if self.repacks else ours


@dataclass(frozen=True, slots=True)
class ProjectorPath:
    """Likewise for a projector. Its steps are all wide, so our kernels keep no packed copy."""

    use_gpu: bool = False
    isa: str | None = None

    @classmethod
    def candidates(cls, *, use_gpu: bool, isa: str | None) -> list["ProjectorPath"]:
        """The fastest first."""
        return [cls(use_gpu=True)] * use_gpu + [cls(isa=isa)] * (isa is not None) + [cls()]

    def __str__(self) -> str:
        if self.use_gpu:
            return "on the GPU"
        return "on the CPU with " + (
            f"llamakv's kernels for {self.isa}" if self.isa else "llama.cpp's kernels"
        )
