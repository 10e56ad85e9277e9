import { JupyterFrontEnd } from '@jupyterlab/application';
import { NotebookActions, NotebookPanel } from '@jupyterlab/notebook';

const NOTEBOOK_PATH = 'workbench.ipynb';

/** A JSON string is a valid Python string literal, so `path` cannot inject code. */
export function generateWidgetCode(path?: string): string {
  const model = path === undefined ? '' : JSON.stringify(path);
  return `import workbench as wb\n\nbench = wb.Workbench(${model})\nbench`;
}

async function writeNotebook(app: JupyterFrontEnd, path: string, source: string): Promise<void> {
  const cell = { cell_type: 'code', source, metadata: {}, outputs: [], execution_count: null };
  await app.serviceManager.contents.save(path, {
    type: 'notebook',
    format: 'json',
    content: { cells: [cell], metadata: {}, nbformat: 4, nbformat_minor: 4 }
  });
}

/** Open `path`, and run the cell whose source is `code` if the kernel has executed nothing yet. */
async function openNotebook(app: JupyterFrontEnd, path: string, code?: string): Promise<void> {
  const kernel = { name: 'python3' };
  const panel: NotebookPanel = await app.commands.execute('docmanager:open', { path, kernel });
  await Promise.all([panel.context.ready, panel.sessionContext.ready]);
  const cell = panel.content.widgets.find(({ model }) => model.sharedModel.getSource() === code);
  const session = panel.sessionContext.session;
  const reply = await session?.kernel?.requestExecute({ code: '', silent: true }).done;
  if (cell && !reply?.content.execution_count) {
    await NotebookActions.runCells(panel.content, [cell], panel.sessionContext);
  }
}

export async function openWorkbench(app: JupyterFrontEnd): Promise<void> {
  const rootDirectory = await app.serviceManager.contents.get('');
  if (!rootDirectory.content.some((entry: { name: string }) => entry.name === NOTEBOOK_PATH)) {
    await writeNotebook(app, NOTEBOOK_PATH, generateWidgetCode());
  }
  await openNotebook(app, NOTEBOOK_PATH, generateWidgetCode());
}

export async function openNewNotebook(
  app: JupyterFrontEnd,
  code: string,
  shouldRun: boolean
): Promise<void> {
  const { path } = await app.serviceManager.contents.newUntitled({ path: '', type: 'notebook' });
  await writeNotebook(app, path, code);
  await openNotebook(app, path, shouldRun ? code : undefined);
}
