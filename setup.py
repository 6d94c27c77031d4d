from setuptools import find_packages, setup

PACKAGES = ["finetune", "heads", "evaluators"]

setup(
    name="finetune",
    version="0.1.0",
    description="Put a task head on a pretrained transformer and train the pair, exactly and fast.",
    python_requires=">=3.11",
    packages=find_packages(include=PACKAGES + [f"{name}.*" for name in PACKAGES]),
    package_data={name: ["py.typed"] for name in PACKAGES},
    install_requires=[
        "accelerate>=1.15",
        "datasets>=4",
        "filelock>=3.12",
        "fsspec>=2024.2",
        "numpy>=1.26",
        "python-dateutil>=2.9",
        "rich>=13",
        "safetensors>=0.4.3",
        "scikit-learn>=1.4",
        "scipy>=1.11",
        "torch>=2.11",
        "transformers>=5.17",
        "wandb>=0.32",
    ],
    extras_require={
        "generation": ["rouge-score", "sacrebleu"],
        "s3": ["s3fs"],
        "tensorboard": ["tensorboard"],
        "dev": [
            "hypothesis",
            "import-linter",
            "moto[s3,server]",
            "mypy",
            "psutil",
            "pytest",
            "pytest-xdist",
            "rouge-score",
            "ruff",
            "s3fs",
            "sacrebleu",
            "seqeval",
            "tensorboard",
            "types-python-dateutil",
        ],
    },
    entry_points={"console_scripts": ["finetune = finetune.cli:main"]},
)
