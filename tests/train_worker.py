"""A training process for the tests to kill, or to start twice under torchrun."""

if __name__ == "__main__":
    import json
    import sys
    from pathlib import Path

    import torch

    from retina_lib.data.phantoms import grading_phantoms
    from retina_lib.training.config import RunConfig
    from retina_lib.training.devices import infer, processes
    from retina_lib.training.trainer import fit, predict_dataset

    settings, folder, cpu = json.loads(sys.argv[1]), Path(sys.argv[2]), torch.device("cpu")
    torch.set_num_threads(int(sys.argv[3]))
    data = grading_phantoms(40, 32)
    if isinstance(settings, dict):
        fit(RunConfig(**settings), data, 0, "cpu", folder / "run.pt", save_every=0)
        sys.exit()
    for config in settings:
        method, _ = fit(RunConfig(**config), data, 0, "cpu")
        seven, (rank, world) = data.where(data.table.index < 7), processes()
        result = {
            "world": world,
            "weights": method.state_dict(),
            "predictions": torch.tensor(predict_dataset(method, seven, cpu)),
            "alone": infer(method, seven.images(), cpu),
        }
        torch.save(result, folder / f"{config['method']}-{rank}.pt")
