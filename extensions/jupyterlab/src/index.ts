import { JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { IFileBrowserFactory } from '@jupyterlab/filebrowser';
import { ILauncher } from '@jupyterlab/launcher';
import { LabIcon } from '@jupyterlab/ui-components';

import { openNewNotebook, openWorkbench, generateWidgetCode } from './notebooks';
import { SidePanel } from './panel';

const OPEN_COMMAND = 'int8-workbench:open';
const OPEN_MODEL_COMMAND = 'int8-workbench:open-model';
const SHOW_PANEL_COMMAND = 'int8-workbench:show-panel';
const MODEL_FILE_PATTERN = /^(config|workbench)\.json$|\.safetensors$/;

// The start URL redirects to /lab?workbench. Read it before JupyterLab rewrites the URL.
const shouldOpenAtStart = new URLSearchParams(window.location.search).has('workbench');

const icon = new LabIcon({
  name: 'int8-workbench:icon',
  svgstr:
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" width="20">' +
    '<path fill="#0072B2" d="M2 21v-5h5v-4h5V8h5V3h5v18z"/></svg>'
});

function activate(
  app: JupyterFrontEnd,
  launcher: ILauncher | null,
  palette: ICommandPalette | null,
  browsers: IFileBrowserFactory | null
): void {
  const panel = new SidePanel(code => void openNewNotebook(app, code, false));
  panel.title.icon = icon;
  panel.title.caption = 'int8 engines and runs';
  app.shell.add(panel, 'left', { rank: 900 });

  const getSelectedItem = () => browsers?.tracker.currentWidget?.selectedItems().next().value;
  app.commands.addCommand(OPEN_COMMAND, {
    label: args => (args.inPalette ? 'Open the int8 workbench' : 'int8 workbench'),
    caption: 'Quantize a model and benchmark it',
    icon: args => (args.inPalette ? undefined : icon),
    execute: () => openWorkbench(app)
  });
  app.commands.addCommand(OPEN_MODEL_COMMAND, {
    label: 'Open in Workbench',
    icon,
    isVisible: () =>
      getSelectedItem()?.type === 'directory' ||
      MODEL_FILE_PATTERN.test(getSelectedItem()?.name ?? ''),
    execute: () => openNewNotebook(app, generateWidgetCode(getSelectedItem()?.path), true)
  });
  app.commands.addCommand(SHOW_PANEL_COMMAND, {
    label: 'Show int8 engines and runs',
    execute: () => app.shell.activateById(panel.id)
  });

  app.contextMenu.addItem({
    command: OPEN_MODEL_COMMAND,
    selector: '.jp-DirListing-item',
    rank: 2
  });
  launcher?.add({ command: OPEN_COMMAND, category: 'Other', rank: 0 });
  for (const command of [OPEN_COMMAND, SHOW_PANEL_COMMAND]) {
    palette?.addItem({ command, category: 'int8 workbench', args: { inPalette: true } });
  }
  if (shouldOpenAtStart) {
    void app.restored.then(() => app.commands.execute(OPEN_COMMAND));
  }
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: 'int8-workbench:plugin',
  description: 'Opens the int8 workbench, and lists its engines and runs.',
  autoStart: true,
  optional: [ILauncher, ICommandPalette, IFileBrowserFactory],
  activate
};

export default plugin;
