import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';
import { Widget } from '@lumino/widgets';

interface IState {
  engines: { name: string; available: boolean; reason: string }[];
  runs: { model: string; qconfig: string; summary: string; code: string }[];
}

/** Use textContent, so that `text` is never parsed as HTML. */
function createElement<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  text: string,
  style = ''
) {
  const node = document.createElement(tag);
  node.textContent = text;
  node.style.cssText = `margin: 0; overflow-wrap: anywhere; ${style}`;
  return node;
}

function createRow(title: HTMLElement, detail: string): HTMLElement {
  const row = createElement('div', '', 'margin: 6px 0');
  row.append(title, createElement('div', detail, 'color: var(--jp-ui-font-color2)'));
  return row;
}

/** This machine's engines and saved runs. It fetches them each time it is shown. */
export class SidePanel extends Widget {
  constructor(private readonly openRun: (code: string) => void) {
    super();
    this.id = 'int8-workbench-panel';
    this.node.style.cssText =
      'padding: 10px; overflow: auto; font-size: var(--jp-ui-font-size1);' +
      'color: var(--jp-ui-font-color1); background: var(--jp-layout-color1)';
  }

  protected onAfterShow(): void {
    this.node.replaceChildren(createElement('p', 'Loading…'));
    this.refreshState().catch(error =>
      this.node.replaceChildren(createElement('p', String(error)))
    );
  }

  private async refreshState(): Promise<void> {
    const settings = ServerConnection.makeSettings();
    const url = URLExt.join(settings.baseUrl, 'int8-workbench', 'state');
    const response = await ServerConnection.makeRequest(url, {}, settings);
    if (!response.ok) {
      throw await ServerConnection.ResponseError.create(response);
    }
    const state: IState = await response.json();
    const engines = state.engines.map(({ name, available, reason }) =>
      createRow(createElement('b', available ? name : `${name} (unavailable)`), reason)
    );
    const runs = state.runs.map(run => {
      const button = createElement('button', `${run.model}, ${run.qconfig}`, 'text-align: left');
      button.title = 'Open this run as Python';
      button.onclick = () => this.openRun(run.code);
      return createRow(button, run.summary);
    });
    this.node.replaceChildren(
      createElement('h3', 'Saved runs'),
      ...(runs.length ? runs : [createElement('p', 'None yet.')]),
      createElement('h3', 'Engines', 'margin-top: 14px'),
      ...engines
    );
  }
}
