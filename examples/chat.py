"""Chat with a language model in the terminal. docs/streams.md has more.

    pip install ".[hub]"
    quantkit quantize hf:HuggingFaceTB/SmolLM2-135M-Instruct --mode weight_only --weights int4 -o smollm2.onnx
    python examples/chat.py smollm2.onnx HuggingFaceTB/SmolLM2-135M-Instruct

An empty line starts a new conversation, and Ctrl-D ends the program.
"""

import argparse
import sys
from contextlib import suppress

import numpy as np
from transformers import AutoTokenizer, TextStreamer

import quantkit as qk

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a decoder with a key-value cache")
parser.add_argument("tokenizer", help="its folder or hub name, with a chat template")
parser.add_argument("--temperature", type=float, default=0.2, help="0 always takes the likeliest token")
parser.add_argument("--max-tokens", type=int, default=256, help="of one answer")
parser.add_argument("--seed", type=int)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
if not tokenizer.chat_template:
    sys.exit(f"{options.tokenizer} has no chat template; use a model that was tuned on instructions.")
stream = qk.Session(options.model).stream(last_only=True)
rng = np.random.default_rng(options.seed)
cached = []


def next_token(context):
    """Runs only the tokens that the stream has not seen."""
    if context[: len(cached)] != cached or len(context) == len(cached):
        stream.reset()
        cached.clear()
    logits = stream.run(np.array([context[len(cached) :]]))["logits"][0, -1]
    cached[:] = context
    return int(np.argmax(logits + options.temperature * rng.gumbel(size=len(logits))))


def answer(messages):
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    tokens, printer = [], TextStreamer(tokenizer)
    while (
        len(tokens) < options.max_tokens and (token := next_token(prompt + tokens)) != tokenizer.eos_token_id
    ):
        tokens.append(token)
        printer.put(np.array([token]))
    printer.end()
    return tokenizer.decode(tokens)


messages = []
with suppress(EOFError, KeyboardInterrupt):
    while True:
        question = input("> ").strip()
        messages = [*messages, {"role": "user", "content": question}] if question else []
        try:
            if messages:
                messages.append({"role": "assistant", "content": answer(messages)})
        except qk.DataError as error:
            print(f"\n{error}\nStarting a new conversation.", file=sys.stderr)
            messages = []
