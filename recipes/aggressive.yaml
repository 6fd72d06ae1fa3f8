# yaml-language-server: $schema=schema.json
description: The default, and half-precision weights before any sample is cut.
ladder: [allocator, spill, micro_batch, checkpointing, chunked_loss, shard, offload, half_weights, max_length]
