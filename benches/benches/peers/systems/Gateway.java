import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.charset.StandardCharsets;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.ExponentialBackoffRetry;

/**
 * Takes Curator's locks for the benchmark's workers.
 *
 * <p>The argument is a list of routes, each {@code OWN_PORT:MEMBERS_PORT}, and each route has one ZooKeeper session. On
 * a connection, a line with a name takes that lock and an empty one releases it. The answer is {@code ok} or an error.
 */
final class Gateway {
    private Gateway() {}

    public static void main(String[] arguments) throws IOException, InterruptedException {
        for (String route : arguments[0].split(",")) {
            String[] ports = route.split(":");
            CuratorFramework curator = CuratorFrameworkFactory.builder()
                    .connectString("127.0.0.1:" + ports[1])
                    .ensembleTracker(false)
                    .retryPolicy(new ExponentialBackoffRetry(100, 10))
                    .build();
            curator.start();
            curator.blockUntilConnected();
            ServerSocket listener = new ServerSocket(Integer.parseInt(ports[0]), 128, InetAddress.getLoopbackAddress());
            new Thread(() -> accept(listener, curator)).start();
        }
    }

    private static void accept(ServerSocket listener, CuratorFramework curator) {
        try {
            while (true) {
                Socket socket = listener.accept();
                new Thread(() -> serve(socket, curator)).start();
            }
        } catch (IOException error) {
            error.printStackTrace();
        }
    }

    private static void serve(Socket socket, CuratorFramework curator) {
        try (socket) {
            socket.setTcpNoDelay(true);
            var lines = new BufferedReader(new InputStreamReader(socket.getInputStream(), StandardCharsets.UTF_8));
            InterProcessMutex mutex = null;
            for (String name = lines.readLine(); name != null; name = lines.readLine()) {
                String answer = "ok";
                try {
                    if (name.isEmpty()) {
                        mutex.release();
                    } else {
                        mutex = new InterProcessMutex(curator, "/locks/" + name);
                        mutex.acquire();
                    }
                } catch (Exception error) {
                    answer = error.toString();
                }
                socket.getOutputStream().write((answer + "\n").getBytes(StandardCharsets.UTF_8));
            }
        } catch (IOException error) {
            error.printStackTrace();
        }
    }
}
