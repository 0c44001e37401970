"""Downloads the data sets from where they are published, for `load` when it gets no folder."""

from pathlib import Path

URLS = {
    "mnist": "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "fashion-mnist": "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    "cifar10": "https://www.cs.toronto.edu/~kriz/",
}

CHECKSUMS = {
    "mnist": {
        "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
    },
    "fashion-mnist": {
        "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
    },
    "cifar10": {"cifar-10-binary.tar.gz": "md5:c32a1d4ab5d03f1284b67883e8d87530"},
}


def download(name: str, *, train: bool) -> Path:
    """Fetch those files of one split that are missing or damaged, and return their folder."""
    import pooch  # here, so that reading from a folder does not need it

    store = pooch.create(pooch.os_cache("lightning-cmi"), "", env="LIGHTNING_CMI_DATA")
    cache = Path(store.abspath) / name
    other_split = "t10k" if train else "train"  # CIFAR-10 has one archive for both splits
    for file, checksum in CHECKSUMS[name].items():
        if file.startswith(other_split):
            continue
        try:
            pooch.retrieve(URLS[name] + file, checksum, fname=file, path=cache)
        except (OSError, ValueError) as error:
            raise OSError(
                f"Could not download {URLS[name] + file}: {error}\n"
                f"Try again, or name a folder that holds {name}."
            ) from error
    return cache
