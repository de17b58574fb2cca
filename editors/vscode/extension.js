// Starts `gk lsp`, and starts it again when its command is changed.

const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

async function start(fileEvents) {
  const [command, ...args] = vscode.workspace.getConfiguration("gk").get("server");
  const documentSelector = ["file", "untitled"].map((scheme) => ({ scheme, language: "gk" }));
  client = new LanguageClient(
    "gk",
    "gk",
    { command, args },
    { documentSelector, synchronize: { fileEvents } },
  );
  try {
    await client.start();
  } catch {
    vscode.window.showErrorMessage(
      `Cannot start "${command}". Install gk with its lsp extra, and put its path in the setting gk.server.`,
    );
  }
}

async function stop() {
  if (client?.isRunning()) {
    await client.dispose();
  }
}

exports.activate = (context) => {
  const files = vscode.workspace.createFileSystemWatcher("**/*.gk");
  const settings = vscode.workspace.onDidChangeConfiguration(async (change) => {
    if (change.affectsConfiguration("gk.server")) {
      await stop();
      await start(files);
    }
  });
  context.subscriptions.push(files, settings);
  return start(files);
};

exports.deactivate = stop;
