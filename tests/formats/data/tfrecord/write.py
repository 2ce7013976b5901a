"""Wrote the shards in this folder, with TensorFlow 2.22. The tests neither run it nor need TensorFlow."""

import tensorflow as tf


def ints(*values):
    return tf.train.Feature(int64_list=tf.train.Int64List(value=values))


def floats(*values):
    return tf.train.Feature(float_list=tf.train.FloatList(value=values))


def strings(*values):
    return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))


def example(i):
    features = {
        "id": ints(i),
        "negative": ints(-(2**40) - i),
        "pair": floats(i, i / 2),
        "name": strings(b"record %d" % i),
        "boxes": floats(*([0.25, 0.5] if i == 6 else [i])),
        "tags": strings(*[b"t"] * (i % 3)),
        "tip": floats(i) if i % 2 else tf.train.Feature(),
        "never": tf.train.Feature(),
    }
    return tf.train.Example(features=tf.train.Features(feature=features | ({"rare": ints(7)} if i == 5 else {})))


def sequence_example(i):
    steps = {
        "id": [ints(i)] * 2,
        "frames": [floats(step, i) for step in range(i)],
        "words": [strings(b"w%d" % step) for step in range(i)],
        "ragged": [ints(*range(step)) for step in range(i)],
    }
    lists = tf.train.FeatureLists(feature_list={k: tf.train.FeatureList(feature=v) for k, v in steps.items()})
    return tf.train.SequenceExample(context=tf.train.Features(feature={"id": ints(i)}), feature_lists=lists)


def write(name, messages, compression=""):
    with tf.io.TFRecordWriter(name, compression) as writer:
        for message in messages:
            writer.write(message.SerializeToString(deterministic=True))


for shard, records in enumerate([range(4), range(0), range(4, 7)]):
    write(f"x.tfrecord-{shard:05}-of-00003", map(example, records))
write("gzip.tfrecord", map(example, range(7)), "GZIP")
write("zlib.tfrecord", map(example, range(7)), "ZLIB")
write("empty_gzip.tfrecord", [], "GZIP")
write("sequence.tfrecord", map(sequence_example, range(4)))
