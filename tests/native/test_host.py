from llamakv.native import host


def test_a_containers_other_processes_count_against_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CGROUPS", [(tmp_path, "memory.max", "anon")])
    (tmp_path / "memory.stat").write_text("file 500\nanon 700\nanon_thp 1\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert host.free_memory() == 300
    (tmp_path / "memory.max").write_text("max\n")
    assert host.free_memory() > 1000
