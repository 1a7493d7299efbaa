import pytest

from ebpf_egress.policy.matchers.files import holds_file


@pytest.mark.parametrize(
    ("part", "is_file"),
    [
        (b'name="a"', False),
        (b'name="a"; filename=""', False),
        (b'name="a"; filename="a.txt"', True),
        (b"name=a;\r\n FileName*=utf-8''a", True),
    ],
)
def test_a_multipart_body_holds_a_file_if_a_part_names_one(part, is_file):
    body = b"--b\r\nContent-Disposition: form-data; " + part + b"\r\n\r\ntext\r\n--b--\r\n"
    assert holds_file(body, multipart=True) is is_file
