"""The engine protocol, the `Engine` that runs an adapter, and one folder for each adapter.

# What runs where

Each engine runs in a child process, so a crash fails one build and no other. Prompts are templated
once, with the model's tokenizer, and sent as token ids. Only `chat` sends messages. Every sampling
field is sent, so a model's `generation_config.json` never applies. What an engine or a machine
cannot run is `skipped`, with a message that says how to enable it.

*Run* means run on a CPU with the real engine. *Read* means written from the engine's source, and
not run. **Nothing has been run on a GPU:** not CUDA's memory figures, vLLM's sleep mode, Ray or
sparse kernels.

| Quantization | transformers | vllm | llamacpp | openai, chat |
|---|---|---|---|---|
| `bf16`, `fp32` | run | run | run | run |
| `fp16` | run | read | read | read |
| `nf4`, `int8` | run | read | no | read |
| `w8a8` | run, dequantized | run | no | read |
| `w8a16`, `fp8`, `fp8_block`, `nvfp4`, `mxfp4` | run, dequantized | read | no | read |
| `gptq`, `awq`, `w4a16` | run, dequantized | read | no | read |
| `sparse24` | run, dequantized | no | no | read |
| GGUF types | no | read | run: `q8_0`, `q4_k_m`, `q2_k` | read |

*Dequantized* weights have the quantization's drift, but the speed and the memory use of a dense
model. The results say so. On vLLM, `nf4` and `int8` need `vllm-bnb-plugin`, `int8` also needs a
`checkpoint`, GGUF needs `vllm-gguf-plugin`, and W4A16 on a CPU needs AVX-512.
"""
