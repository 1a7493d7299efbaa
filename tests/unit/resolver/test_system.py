from ebpf_egress.resolver import system
from ebpf_egress.resolver.system import WatchedFile, parse_hosts, parse_resolv_conf


def test_resolv_conf_as_people_save_it(tmp_path):
    file = tmp_path / "resolv.conf"
    watched = WatchedFile(str(file), parse_resolv_conf)
    assert watched.value == (["127.0.0.1"], [])
    file.write_bytes(
        b"\xef\xbb\xbfnameserver 192.0.2.1 # caf\xe9\r\n#nameserver 192.0.2.2\r\ndomain old.test\r\n"
        b"search A.test. b.test . ; c.test\r\nnameserver\t2001:db8::1\r\nnameserver oops\r\nnameserver\r\n"
    )
    assert watched.refresh() and not watched.refresh()
    assert watched.value == (["192.0.2.1", "2001:db8::1"], ["a.test", "b.test"])


def test_a_hosts_file_as_people_save_it():
    text = (
        "192.0.2.1\tDB.test. db # a.test\r\n\r\n  2001:DB8::1 db.test\r\n192.0.2.1 db\r\n"
        "0.0.0.0 ads.test\r\nfe80::1%lo0 localhost\r\ndb.test 192.0.2.9\r\n192.0.2.2 bad*name\r\n192.0.2.3"
    )
    assert parse_hosts(text) == {"db.test": ["192.0.2.1", "2001:db8::1"], "db": ["192.0.2.1"]}


def test_a_hosts_file_is_read_up_to_its_limit():
    text = "".join(f"192.0.2.1 host{number}\n" for number in range(system.MAX_HOSTS + 5))
    assert len(parse_hosts(text)) == system.MAX_HOSTS
