"""Bytes from disks and object stores. Formats build on these modules:

- `listing.find_files` and `listing.named_files` give a `files.FileSet`, which reads whole files and byte ranges.
- `unpack.Unpacked` reads compressed shards as if they were plain.
- `index.dataset_index` and `index.shard_index` keep what a scan found, in `strings.Strings` and arrays.
- `scanning.scan_each` scans files side by side. A scan's module should not import JAX, which would slow its processes.
- `blocks.BlockCache` keeps decoded or downloaded blocks.
- `json_values.parse_json` parses within the depth limit, and `parallel.run_all` maps on short-lived threads.
"""
