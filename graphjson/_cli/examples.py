"""The examples that end each command's --help. A test parses them all."""

EXAMPLES = {
    "capture": ["-o graphs/ -- python train.py", "-o graphs/ --check -- torchrun --nproc-per-node 8 train.py"],
    "validate": ["graphs/ --strict", "graph.json --inputs dump.safetensors --target b200"],
    "fmt": ["graphs/ --check"],
    "run": ["graph.json --check --no-split", "graph.json --inputs dump.safetensors --output out.safetensors"],
    "compare": ["graph.json out.safetensors --inputs dump.safetensors"],
    "reduce": [
        "graph.json --inputs dump.safetensors --until mismatch -o small/",
        "graph.json --until refused --target b200 -o small/",
    ],
    "repro": ["small/graph.json --inputs small/inputs.safetensors -o report/"],
    "support": ["graphs/ --target h100 b200 --cudnn 9.19 9.24"],
    "compile": ["graph.json --target b200 -o graph.plan"],
    "bench": ["graph.json --tune"],
    "upgrade": ["old.json -o graph.json"],
    "extract": ["train.log -o graphs/"],
    "show": ["graph.json", "graph.json --format mermaid"],
    "diff": ["works.json fails.json"],
    "schema": ["> graph.schema.json"],
    "explain": ["GJ301"],
    "doctor": ["--self-test"],
}


def epilog(command: str) -> str:
    return "\n".join(["examples:", *(f"  graphjson {command} {words}" for words in EXAMPLES.get(command, ()))])
