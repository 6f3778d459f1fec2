"""A training process for the tests to kill, or to start twice under torchrun."""

if __name__ == "__main__":
    import json
    import sys
    from pathlib import Path

    import torch

    from retina_lib.data.phantoms import grading_phantoms
    from retina_lib.data.sequences import sequence_phantoms
    from retina_lib.training.config import RunConfig
    from retina_lib.training.devices import infer, infer_exams, processes
    from retina_lib.training.trainer import fit, predict_dataset

    settings, folder, cpu = json.loads(sys.argv[1]), Path(sys.argv[2]), torch.device("cpu")
    torch.set_num_threads(int(sys.argv[3]))
    data = grading_phantoms(40, 32)
    if isinstance(settings, dict):
        fit(RunConfig(**settings), data, 0, "cpu", folder / "run.pt", save_every=0)
        sys.exit()
    for config in settings:
        own = sequence_phantoms(20, 32) if config["method"].startswith("exam-") else data
        method, _ = fit(RunConfig(**config), own, 0, "cpu")
        seven, (rank, world) = own.where(own.table.index < 7), processes()
        if method.by_exam:
            frames = [(i, own.pixels[frame]) for i in range(7) for frame in own.frames[i]]
            alone = torch.stack([answer for _, answer in infer_exams(method, frames, cpu)])
        else:
            alone = infer(method, seven.images(), cpu)
        result = {
            "world": world,
            "weights": method.state_dict(),
            "predictions": torch.tensor(predict_dataset(method, seven, cpu)),
            "alone": alone,
        }
        torch.save(result, folder / f"{config['method']}-{rank}.pt")
