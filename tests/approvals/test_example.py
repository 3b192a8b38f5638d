import subprocess
import sys

from tests.support.programs import ROOT


def test_the_support_service_pays_once_though_an_instance_is_killed_mid_refund(api, tmp_path):
    command = [sys.executable, ROOT / "examples/support_service.py"]
    told = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True)
    killed, asked, first, second, *answers, paid = told.stdout.splitlines()
    assert killed == "An instance was killed while waiting for the bank"
    assert asked == "The other one asks about grant_voucher {'euros': 10}"
    assert first == "staff-1: approved"
    assert "was already approved from Python by staff-1" in second
    assert answers == ["Answer: Refunded 80 euros. Granted a voucher of 10 euros."] * 2
    assert paid == "Paid: [('refund', 80), ('voucher', 10)]"
