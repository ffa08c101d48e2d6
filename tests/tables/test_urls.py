"""Inputs, models and outputs at URLs, on a real S3 server that is started on 127.0.0.1."""

import json
import pickle
import sys
import threading
import uuid
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import zarr
from cli.running import run
from safetensors.numpy import save_file
from saving import values_of

import pdd_stream as ps
from pdd_stream.runtime.files import atomic_path

X = np.random.default_rng(0).normal(size=(3000, 3))
FRAME = pd.DataFrame(X, columns=list("abc"))
SECRET = "hunter2/xyz"


class Server:
    """moto's S3, with a count of the bytes that it sends and a way to make requests fail."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        self.app, self.sent, self.drops = create_backend_app("s3"), 0, lambda request: False
        self.http = make_server("127.0.0.1", 0, self.answer, threaded=True)
        self.http.RequestHandlerClass.log = lambda *_: None
        self.address = f"127.0.0.1:{self.http.port}"
        threading.Thread(target=self.http.serve_forever, args=[0.01], daemon=True).start()

    def answer(self, request, start_response):
        if not self.drops(request):
            body = b"".join(self.app(request, start_response))
            self.sent += len(body)
            yield body
            return
        if request["REQUEST_METHOD"] == "GET":
            body = b"".join(self.app(request, start_response))
            yield body[: len(body) // 2]
        request["werkzeug.socket"].shutdown(2)
        raise ConnectionAbortedError


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("moto")
    server = Server()
    yield server
    server.http.shutdown()


@pytest.fixture
def bucket(server, no_other_hosts, monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{server.address}")
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 2)
    monkeypatch.setattr(server, "drops", server.drops)
    s3fs.S3FileSystem().mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


@pytest.fixture(params=["s3", "memory", "file"])
def root(request, tmp_path):
    if request.param == "s3":
        yield request.getfixturevalue("bucket")
    elif request.param == "file":
        (tmp_path / "store").mkdir()
        yield f"file://{tmp_path}/store"
    else:
        yield "memory://store"
        fsspec.filesystem("memory").store.clear()


@pytest.fixture(scope="module")
def model():
    return ps.condense(FRAME, k=3, theta=1)


def put(local, url):
    store, inner = fsspec.url_to_fs(url)
    store.put(str(local), inner, recursive=local.is_dir())
    return url


def put_bytes(content, url):
    store, inner = fsspec.url_to_fs(url)
    store.pipe(inner, content)
    return url


def list_names(url):
    store, inner = fsspec.url_to_fs(url, skip_instance_cache=True)
    return [name.rpartition("/")[2] for name in store.find(inner)]


def write_hdf5(path, values=X, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=values, **options)


WRITERS = {
    "a.csv.gz": lambda path: FRAME.to_csv(path, index=False),
    "a.zip": lambda path: FRAME.to_csv(path, index=False),
    "a.xlsx": lambda path: FRAME[:50].to_excel(path, index=False),
    "a.parquet": lambda path: FRAME.to_parquet(path, row_group_size=700),
    "flat.h5": write_hdf5,
    "chunked.h5": lambda path: write_hdf5(path, chunks=(100, 2), compression="gzip"),
    "a.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "a.npz": lambda path: np.savez(path, X=X),
    "a.mat": lambda path: scipy.io.savemat(path, {"X": X}),
    "a.safetensors": lambda path: save_file({"X": X}, path),
    "a.zarr": lambda path: zarr.create_array(path, data=X, chunks=(1000, 3)),
}


def test_every_format_has_the_same_rows_at_a_url(root, tmp_path):
    for name, write in WRITERS.items():
        write(tmp_path / name)
        table = pickle.loads(pickle.dumps(ps.open_table(put(tmp_path / name, f"{root}/{name}"))))
        if name.endswith("xlsx"):
            np.testing.assert_allclose(values_of(table, 1000), X[:50], 1e-14)
        else:
            np.testing.assert_array_equal(values_of(table, 1000), X, name)


@pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")
def test_globs_and_folders(root, tmp_path):
    FRAME.assign(site=np.repeat([1, 2], 1500)).to_parquet(tmp_path / "p", partition_cols="site")
    (tmp_path / "p/_SUCCESS").touch()
    (tmp_path / "p/site=1/.unfinished.parquet").touch()
    put(tmp_path / "p", f"{root}/p")
    for pattern in ("p", "p/", "p/*/*.parquet", "**/*.parquet"):
        (*blocks,) = ps.open_table(f"{root}/{pattern}", index="site").blocks()
        assert (np.vstack([block.values for block in blocks]) == X).all()
        assert [set(block.index) for block in blocks] == [{1}, {2}]
    with pytest.raises(FileNotFoundError, match="No file matches"):
        ps.open_table(f"{root}/*.csv")
    with pytest.raises(FileNotFoundError, match=r"b\.csv does not exist"):
        ps.open_table(f"{root}/b.csv")


def test_a_deleted_file_of_a_delta_table_is_refused(bucket):
    for name in "ab":
        put_bytes(FRAME.to_parquet(), f"{bucket}/t/{name}.parquet")
    log = json.dumps({"add": {"path": "a.parquet"}}).encode()
    put_bytes(log, f"{bucket}/t/_delta_log/{0:020}.json")
    assert ps.open_table(f"{bucket}/t/a.parquet").shape == X.shape
    with pytest.raises(ps.InputError, match=r"b\.parquet holds rows that are not in the current"):
        ps.open_table(f"{bucket}/t/*.parquet")


def test_models_and_results_are_those_of_local_files(root, model, tmp_path):
    data = put_bytes(FRAME.to_parquet(), f"{root}/a.parquet")
    ps.condense(data, k=3, theta=1).save(f"{root}/m.h5")
    loaded = ps.load(Path(f"{root}/m.h5"))
    assert (loaded.rows == model.rows).all()
    ps.write_scores(loaded, data, f"{root}/s.parquet", incidents=f"{root}/i.csv")
    with fsspec.open(f"{root}/s.parquet") as file:
        assert (pd.read_parquet(file).score == model.anomaly_score(X)).all()
    assert list_names(root) == ["a.parquet", "i.csv", "m.h5", "s.parquet"]
    with pytest.raises(ps.InputError, match="is also an input"):
        ps.write_scores(loaded, data, data)
    with pytest.raises(ps.InputError, match="not a pdd-stream model"):
        ps.load(data)


def test_a_running_summary_replaces_itself(root):
    summary, today = f"{root}/so_far.parquet", put_bytes(FRAME.to_parquet(), f"{root}/a.parquet")
    ps.coreset(today, 20, output=summary)
    ps.coreset([summary, today], 20, weights="weight", output=summary)
    with fsspec.open(summary) as file:
        rows = pd.read_parquet(file)
    assert rows.weight.sum() == 2 * len(X) and rows.a.isin(FRAME.a).all()


def test_the_command_takes_urls_and_shows_no_credentials(bucket, tmp_path):
    put_bytes(FRAME.to_csv(index=False).encode(), f"{bucket}/a.csv")
    signed = fsspec.filesystem("s3").url(f"{bucket}/a.csv")
    model, report = f"{bucket}/m.h5", f"{bucket}/r.html"
    for command in [
        ("condense", signed, "-o", model, "--k", 3, "--theta", 1),
        ("info", signed),
        ("info", model),
        ("score", model, f"{bucket}/a*.csv", "-o", f"{bucket}/s.csv"),
        ("report", model, signed, "-o", report),
    ]:
        done = run(*command)
        assert done.status == 0 and "Signature" not in done.out + done.err, done
    assert list_names(bucket) == ["a.csv", "m.h5", "r.html", "s.csv"]
    assert b"Signature" not in fsspec.filesystem("s3").cat(report)


def test_a_nightly_summary_counts_a_row_once_though_the_store_was_away(server, bucket, tmp_path):
    job = f'[jobs.a]\ninput = "{bucket}/*.parquet"\noutput = "out"\nmodel = "coreset"\nsize = 20'
    (tmp_path / "jobs.toml").write_text(job)

    def run_night():
        status = run("nightly", tmp_path / "jobs.toml").status
        return status, pd.read_parquet(tmp_path / "out/coreset.parquet").weight.sum()

    put_bytes(FRAME[:1000].to_parquet(), f"{bucket}/monday.parquet")
    assert run_night() == (0, 1000)
    put_bytes(FRAME[1000:].to_parquet(), f"{bucket}/tuesday.parquet")
    server.drops = is_download
    status, weight = run_night()
    assert status != 0 and weight == 1000
    server.drops = lambda request: False
    assert run_night() == run_night() == (0, 3000)


def test_parquet_and_hdf5_are_read_by_ranges(server, bucket, tmp_path):
    wide = pd.DataFrame(np.random.default_rng(0).random((30_000, 20))).add_prefix("c")
    wide.to_parquet(tmp_path / "a.parquet", use_dictionary=False)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, name in enumerate(wide):
            file.create_dataset(name, data=wide[name], chunks=(1000,) if number % 2 else None)
    for name in ("a.parquet", "a.h5"):
        url, server.sent = put(tmp_path / name, f"{bucket}/{name}"), 0
        values = values_of(ps.open_table(url, columns=["c4", "c9"]), 5000)
        assert (values == wide[["c4", "c9"]].to_numpy()).all()
        assert server.sent < (tmp_path / name).stat().st_size / 2


def test_a_change_of_the_same_size_is_noticed(root):
    table = ps.open_table(url := put_bytes(b"a,b\n1,2\n", f"{root}/a.csv"))
    assert values_of(table).tolist() == [[1, 2]]
    put_bytes(b"a,b\n3,4\n", url)
    with pytest.raises(ps.InputError, match="changed while it was being read"):
        values_of(table)


def test_values_outside_a_remote_hdf5_file_are_not_made_up(bucket, tmp_path):
    write_hdf5(tmp_path / "part.h5")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        layout = h5py.VirtualLayout(X.shape, float)
        layout[:] = h5py.VirtualSource("part.h5", "X", X.shape)
        file.create_virtual_dataset("virtual", layout)
        file.update(X=X + 1, linked=h5py.ExternalLink("part.h5", "X"))
    url = put(tmp_path / "a.h5", f"{bucket}/a.h5")
    for dataset, cause in [("virtual", "other files"), ("linked", "leads nowhere")]:
        with pytest.raises(ps.InputError, match=cause):
            ps.open_table(url, dataset=dataset)


def test_a_wrong_key_is_named_as_such(bucket, model, monkeypatch):
    url = put_bytes(FRAME.to_parquet(), f"{bucket}/a.parquet")
    # From here on the server looks keys up, and it does not know the dummy one.
    monkeypatch.setattr("moto.settings.INITIAL_NO_AUTH_ACTION_COUNT", 0)
    for use in (ps.open_table, ps.load, lambda url: model.save(f"{url}.h5")):
        with pytest.raises(ps.InputError, match=r"Access to s3://.* was refused.*credentials"):
            use(url)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "flat.h5", "chunked.h5", "a.zarr"])
def test_a_dropped_connection_is_retried_and_then_reported(server, bucket, tmp_path, name):
    WRITERS[name](tmp_path / name)
    table = ps.open_table(put(tmp_path / name, f"{bucket}/{name}"))
    failures = iter([True])
    server.drops = lambda request: is_download(request) and next(failures, False)
    assert (values_of(table, 1000) == X).all() and not list(failures)
    server.drops = is_download
    with pytest.raises(ps.InputError, match=r"cannot be reached .* try again"):
        values_of(table, 1000)


def is_download(request):
    return request["REQUEST_METHOD"] == "GET" and "list-type" not in request["QUERY_STRING"]


def test_an_output_appears_whole_or_not_at_all(server, bucket):
    url, content = put_bytes(b"old", f"{bucket}/out.bin"), bytes(6 << 20)
    with pytest.raises(KeyboardInterrupt), atomic_path(url) as path:
        path.write_bytes(b"half")
        raise KeyboardInterrupt
    server.drops = lambda request: "partNumber=2" in request["QUERY_STRING"]
    with pytest.raises(ps.InputError, match="cannot be reached"), atomic_path(url) as path:
        path.write_bytes(content)
    store = fsspec.filesystem("s3")
    assert store.cat(url) == b"old" and list_names(bucket) == ["out.bin"]
    assert not store.list_multipart_uploads(bucket.removeprefix("s3://"))
    server.drops = lambda request: False
    with atomic_path(url) as path:
        path.write_bytes(content)
    assert store.cat(url) == content and not path.exists()
    with pytest.raises(FileNotFoundError, match="bucket"), atomic_path("s3://absent/out.bin"):
        pytest.fail("the work began")


def test_a_web_server_without_ranges_and_a_member_of_an_archive(tmp_path):
    pytest.importorskip("aiohttp")
    WRITERS["a.parquet"](tmp_path / "a.parquet")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(tmp_path / "a.parquet", "a.parquet")
    assert (values_of(ps.open_table(f"zip://*.parquet::{tmp_path}/a.zip"), 1000) == X).all()
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        try:
            table = ps.open_table(f"http://me:secret@127.0.0.1:{web.server_port}/a.parquet")
            assert (values_of(table, 1000) == X).all()
        finally:
            web.shutdown()


def test_a_missing_back_end_is_named(model):
    for use in (ps.open_table, ps.load, model.save):
        with pytest.raises(ImportError, match="needs the package gcsfs"):
            use("gs://bucket/a.h5")
    with pytest.raises(ps.InputError, match="fsspec does not know"):
        ps.open_table("nosuch://a.csv")


def test_credentials_open_the_file_but_are_never_shown(bucket, closed_port, tmp_path):
    put_bytes(FRAME.to_csv(index=False).encode(), f"{bucket}/a.csv")
    signed = fsspec.filesystem("s3").url(f"{bucket}/a.csv")
    plain, _, query = signed.partition("?")
    table = pickle.loads(pickle.dumps(ps.open_table(signed)))
    assert (values_of(table, 1000) == X).all() and table.locate(5) == (plain, 5)
    ps.condense(table, k=3, theta=1).save(tmp_path / "m.h5")
    assert query[-12:].encode() not in (tmp_path / "m.h5").read_bytes()
    urls = [f"s3://me:{SECRET}@bucket/a.csv", f"gs://me:{SECRET}@bucket/a.csv"]
    urls += [f"{plain}.absent?token={SECRET}", f"http://me:hunter2@127.0.0.1:{closed_port}/a.csv"]
    for url in urls:
        for use in (ps.open_table, ps.load, lambda url: ps.condense(X, workdir=url)):
            with pytest.raises(ps.InputError) as caught:
                use(url)
            assert "hunter2" not in str(caught.value) and caught.value.__cause__ is None


@pytest.mark.slow
def test_dask_workers_read_a_url(server, bucket, model, tmp_path):
    from distributed import Client

    WRITERS["a.parquet"](tmp_path / "a.parquet")
    urls = [put(tmp_path / "a.parquet", f"{root}/a.parquet") for root in (bucket, "memory://x")]
    with Client(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as dask:
        for url in urls:
            found = ps.condense(url, k=3, theta=1, client=dask, workdir=tmp_path / "work")
            assert (found.rows == model.rows).all()
        assert all(dask.run(lambda: "s3fs" in sys.modules).values())
