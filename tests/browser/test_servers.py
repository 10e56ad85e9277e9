"""Authentication on each server, and whether a client can execute code in its kernels."""

import json

import psutil
import pytest

pytestmark = [pytest.mark.browser, pytest.mark.hub]
GET_KERNEL_ID_SCRIPTS = {
    "lab": """async () => {
      const { token } = JSON.parse(document.getElementById('jupyter-config-data').textContent);
      const headers = { Authorization: `token ${token}` };
      return (await (await fetch('/api/kernels', { method: 'POST', headers })).json()).id;
    }""",
    "dashboard": "JSON.parse(document.getElementById('jupyter-config-data').textContent).kernelId",
}
# A kernel answers in order, so the reply to the second request shows that the first was handled.
EXECUTE_CODE_SCRIPT = """async ([kernelId, code]) => {
  const socket = new WebSocket(`ws://${location.host}/api/kernels/${kernelId}/channels`);
  await new Promise(resolve => (socket.onopen = resolve));
  const send = (type, content) => {
    const header = { msg_id: type, msg_type: type, session: 'test', version: '5.3' };
    const message = { header, parent_header: {}, metadata: {}, content, channel: 'shell' };
    socket.send(JSON.stringify(message));
  };
  send('execute_request', { code, silent: false });
  send('comm_info_request', {});
  await new Promise(resolve => {
    socket.onmessage = ({ data }) => {
      if (typeof data === 'string' && JSON.parse(data).msg_type === 'comm_info_reply') resolve();
    };
  });
}"""


@pytest.mark.parametrize(("subcommand", "can_execute_code"), [("lab", True), ("dashboard", False)])
def test_launched_address_opens_widget_and_only_lab_executes_code(
    serve, new_page, tmp_path, subcommand, can_execute_code
):
    server, page = serve(subcommand), new_page()
    address = server.launch_record.read_text()
    assert address.startswith("file:")  # so that no token is in the browser's command line
    page.goto(address, wait_until="commit")
    page.get_by_role("button", name="Quantize").wait_for()

    marker = tmp_path / "executed"
    page.evaluate(
        EXECUTE_CODE_SCRIPT,
        [page.evaluate(GET_KERNEL_ID_SCRIPTS[subcommand]), f"open({str(marker)!r}, 'w')"],
    )
    assert marker.exists() == can_execute_code


@pytest.mark.parametrize(("subcommand", "path"), [("lab", "/lab"), ("dashboard", "/")])
def test_token_from_environment_is_required_and_not_printed(serve, subcommand, path):
    server = serve(subcommand, token="only-for-this-test")
    assert "only-for-this-test" not in server.printed_address
    assert server.get_status(f"{path}?token=wrong") == 302
    assert server.get_status(f"{path}?token=only-for-this-test") == 200


@pytest.mark.parametrize(("subcommand", "path"), [("lab", "/lab"), ("dashboard", "/")])
def test_config_files_cannot_change_token_or_address(serve, tmp_path, subcommand, path):
    # Another loopback address shows whether `ip` is obeyed, without opening the server to others.
    open_access = {"ip": "127.0.0.2", "token": "", "password": ""}
    open_access["identity_provider_class"] = "jupyter_server.auth.IdentityProvider"
    config = dict.fromkeys(("ServerApp", "LabApp", "NotebookApp", "Voila"), open_access)
    config["IdentityProvider"] = {"token": ""}
    (directory := tmp_path / "JUPYTER_CONFIG_DIR").mkdir()
    for name in "jupyter_config", "jupyter_server_config", "jupyter_lab_config", "voila":
        (directory / f"{name}.json").write_text(json.dumps(config))
    server = serve(subcommand, cwd=directory)
    assert (server.get_status(path), server.get_status(server.printed_address) < 400) == (302, True)
    assert server.get_status("/api/kernels/00000000-0000-0000-0000-000000000000") == 403
    connections = [
        connection
        for child in psutil.Process().children()
        for connection in child.net_connections()
    ]
    assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {
        "127.0.0.1"
    }
